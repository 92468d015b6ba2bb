"""What the job's Python objects say about blocks: which tensor owns each, and which variable holds it."""
