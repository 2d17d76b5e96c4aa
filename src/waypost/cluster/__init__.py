"""How ranks agree, on a channel of Waypost's own."""
