"""Arrays of every library, seen as views: an address, a shape and strides."""
