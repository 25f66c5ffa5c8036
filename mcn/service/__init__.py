"""The HTTP service, its web page and the `mcn` command."""
