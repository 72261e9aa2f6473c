"""How workers agree and what they share. Every collective call is made here."""
