"""What runs inside a user's training process."""
