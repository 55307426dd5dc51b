from kit_console.cli.main import main

main()
