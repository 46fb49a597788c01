from benchmarks.browser.speed import main

if __name__ == "__main__":
    raise SystemExit(main())
