"""Where a recording goes: its folder and id, and copying it to and from a remote store."""
