from handful.cli.main import main

main()
