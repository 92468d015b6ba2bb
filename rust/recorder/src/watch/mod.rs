//! Measures chosen lines as they run, apart from any recording.
