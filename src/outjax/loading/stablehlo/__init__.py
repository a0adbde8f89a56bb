"""A StableHLO module as a JAX function: of an artifact, `call_exported` or `XlaCallModule`."""
