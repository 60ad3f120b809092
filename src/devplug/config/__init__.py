"""Reads config files as people save them, and says exactly what is wrong with one."""
