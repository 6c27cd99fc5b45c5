from mechplan.cli.main import main

main()
