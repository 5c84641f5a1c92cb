"""The one IR that every stage of the compiler shares."""
