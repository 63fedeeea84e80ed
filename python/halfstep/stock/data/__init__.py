"""From a job's files to the samples of its stream, by the same rules as the native engine."""
