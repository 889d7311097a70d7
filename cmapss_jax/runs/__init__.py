"""The run directory: serialization, atomic publication and format migrations. The only user of Orbax."""
