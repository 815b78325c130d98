"""Many hosts behind one Worker, on Ray. Nothing imports this unless the server has the `ray` setting."""
