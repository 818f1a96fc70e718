url: "jdbc:sqlite:../hilltop.db"
