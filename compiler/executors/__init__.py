"""Turns a program into a Relax VM executable, in one of two ways."""
