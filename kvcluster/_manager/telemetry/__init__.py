"""What a manager tells the publisher."""
