"""The checks behind `treesearch doctor`: of the host, and of real guests on a throw-away server."""
