"""Connections to model servers, and the ways in which a call fails."""
