"""The one model, loop, clock and memory meter that every method runs under."""
