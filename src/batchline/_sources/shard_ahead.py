from batchline._sources.look_ahead import LookAhead as LookAhead
