# An engine's fitted costs are exported only if they beat the defaults with sources and with families left out.
policy: if_better
