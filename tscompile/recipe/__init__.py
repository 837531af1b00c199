"""`tscompile build --recipe`: a matrix of builds, with pins, gates and packages."""
