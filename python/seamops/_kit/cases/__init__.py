"""Cases: calls described by their arguments' shapes, from a spec or a trace."""
