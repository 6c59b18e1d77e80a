"""`ladder report`: incidents and what they cost, read back from the router's log."""
