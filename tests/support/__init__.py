"""What tests share: REDCap and database servers, small projects and configs."""
