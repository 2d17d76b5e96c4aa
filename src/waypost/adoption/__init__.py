"""Reaching the trainers of a program that never names Waypost."""
