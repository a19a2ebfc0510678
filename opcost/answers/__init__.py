"""From a question's flags to all that can be shown of its answer, for the command line and the web page alike."""
