version: v2
lint:
  use: [STANDARD, COMMENTS]
  # WorkerService keeps its name in halfstep.v1, and its messages use that package's. No file is in a cycle.
  except: [PACKAGE_NO_IMPORT_CYCLE]
breaking:
  use: [FILE]
