"""Tables, figures and pages. Each is a pure function of a stored `Run`."""
