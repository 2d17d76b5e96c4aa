"""Stores across a network: one `RemoteStore`, over a driver for obstore or for Multi-Storage Client."""
