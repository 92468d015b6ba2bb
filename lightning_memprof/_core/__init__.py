"""One segment's recording, for any framework. A driver says what happened, and this records it."""
