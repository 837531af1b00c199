from tsrun.cli import main

main()
