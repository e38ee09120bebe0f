"""The `dinokit` command. It imports a part of the library only when a command needs it."""
