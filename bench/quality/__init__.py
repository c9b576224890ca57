"""How far reduced precision moves the answers."""
