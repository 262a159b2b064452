"""Operations on images that use a fused kernel on the CPU, and torch's operations elsewhere."""
