# Our best offline phase recognition, which sees the whole video, for indexing an archive.
base: phase
phase:
  backbone: bilstm
