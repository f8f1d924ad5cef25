"""What the server makes of the updates that clients return."""
