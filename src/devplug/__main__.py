from devplug.cli import main

main()
