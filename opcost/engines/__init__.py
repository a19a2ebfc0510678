"""What each engine starts with, holds in memory, and refuses."""
