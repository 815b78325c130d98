"""The fork benchmark, behind both `treesearch bench` and `make bench`: treesearch beside its floor and its peers."""
