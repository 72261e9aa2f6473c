"""Queries against blocks of candidates, in bounded memory."""
