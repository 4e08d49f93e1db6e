"""Other people's libraries, each behind one small interface. Import the module that you need."""
