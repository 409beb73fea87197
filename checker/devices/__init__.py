"""The devices under test, behind one interface."""
