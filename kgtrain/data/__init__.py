"""From files, downloads and generators to a `Graph`."""
