"""What shapes a block besides its tokens: weights, adapters and images, each named by its content."""
