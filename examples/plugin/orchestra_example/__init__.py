"""One plugin of each kind. Orchestra imports a module only when one of its names is asked for."""
