"""The only code that imports TRL, names anything private in it, or patches it. `seams` lists what it relies on."""
