from tscompile.cli import main

main()
