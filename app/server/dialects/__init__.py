"""An adapter for each API: its request becomes an `ApiRequest`, and an `Exchange` becomes its reply."""
