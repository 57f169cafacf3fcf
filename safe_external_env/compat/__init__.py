"""All that exists only for code written for upstream's class, or stored by release 0.1.0. Each module says why."""
