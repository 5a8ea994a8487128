"""What the device is, its measured ceilings, and the roofline they give."""
