"""Answers clients' requests, whichever transport brings them."""
