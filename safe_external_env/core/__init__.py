"""The life of episodes, under one lock. It knows no Ray and no spaces, and only ``waiting`` and ``aio`` block."""
